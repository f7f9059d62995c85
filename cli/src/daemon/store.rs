//! The flags that name a shared store.

use std::path::PathBuf;

use sidelight_aggregator::SharedStore;

/// The URLs are checked when they are used, as an error from here would quote their passwords.
#[derive(clap::Args)]
#[command(next_help_heading = "Shared store (for several aggregators)")]
pub(crate) struct StoreArgs {
    /// PostgreSQL, as postgres://USER@HOST,HOST/DATABASE?sslmode=verify-full&sslrootcert=FILE
    #[arg(long, value_name = "URL", requires = "blocks")]
    store: Option<String>,
    /// S3, as s3://BUCKET/PREFIX?region=REGION&endpoint=URL&ca_file=FILE; credentials come from the AWS_* variables or the instance's role
    #[arg(long, value_name = "URL", requires = "store")]
    blocks: Option<String>,
    /// A file that holds PostgreSQL's password, if neither the URL nor PGPASSWORD does
    #[arg(long, value_name = "FILE", requires = "store")]
    store_password_file: Option<PathBuf>,
}

impl StoreArgs {
    pub(crate) fn config(&self) -> Option<SharedStore> {
        let mut config = SharedStore::new(self.store.as_ref()?, self.blocks.as_ref()?);
        config.password_file.clone_from(&self.store_password_file);
        Some(config)
    }
}
