//! `sidelight files`: one directory of a run's sandbox.

use sidelight_proto::v1::{FileInfo, FileKind, ListFilesRequest, Selector};

use crate::error::{Error, Result};
use crate::select;
use crate::terminal::table::{Cell, Table};
use crate::terminal::{ACCENT, DIM, PLAIN, units};

/// List the files in a task's sandbox
#[derive(clap::Args)]
#[command(after_help = "\
The task's sidecar must have sandbox access switched on.

Examples:
  sidelight files etl-7                        the top of its sandbox
  sidelight files etl-7 reports                one directory
  sidelight logs etl-7 --file reports/day.csv  read one of the files")]
pub(crate) struct Args {
    /// A task id, or the start of one
    #[arg(value_name = "TASK")]
    name: Option<String>,
    /// A directory within the sandbox
    #[arg(value_name = "DIRECTORY")]
    directory: Option<String>,
    /// The directory, when the run is selected by flags alone
    #[arg(long, value_name = "DIRECTORY")]
    path: Option<String>,
    #[command(flatten)]
    query: super::query::QueryArgs,
}

pub(crate) async fn run(mut args: Args) -> Result {
    args.query.selector.task.extend(args.name);
    if args.query.selector.unresolved() == Selector::default() {
        return Err(Error::bad_request(
            "name a task, as in `sidelight files TASK`; `sidelight runs` lists them",
        ));
    }
    let (client, selector) = args.query.connect().await?;
    select::require_one(&client, &selector, "Type more of the id, or add a --framework id or --run.").await?;
    let path = args.directory.or(args.path).unwrap_or_default();
    let mut request = ListFilesRequest { selector: Some(selector), path, ..Default::default() };
    let mut answer = client.call(client.output().list_files(request.clone())).await?;
    // A newer attempt may start between two pages.
    if let Some(source) = &answer.source {
        request.selector = Some(Selector { run: vec![source.container_id.clone()], ..Default::default() });
    }
    while !answer.next_page_token.is_empty() {
        request.page_token = answer.next_page_token;
        let page = client.call(client.output().list_files(request.clone())).await?;
        answer.files.extend(page.files);
        answer.next_page_token = page.next_page_token;
    }
    args.query.print(&answer, || render(&answer.files))
}

fn render(files: &[FileInfo]) -> String {
    let mut table = Table::new(["MODE", "SIZE", "MODIFIED", "PATH"]);
    files.iter().for_each(|file| table.row(cells(file)));
    if files.is_empty() { "The directory is empty.\n".to_owned() } else { table.render(None) }
}

fn cells(file: &FileInfo) -> [Cell; 4] {
    let (kind, suffix, style) = match file.kind() {
        FileKind::Regular => ('-', "", PLAIN),
        FileKind::Directory => ('d', "/", ACCENT),
        FileKind::Symlink => ('l', "", DIM),
        FileKind::Other | FileKind::Unspecified => ('?', "", DIM),
    };
    let permissions =
        "rwxrwxrwx".chars().enumerate().map(|(bit, c)| if file.mode & (0o400 >> bit) == 0 { '-' } else { c });
    [
        [kind].into_iter().chain(permissions).collect::<String>().into(),
        Cell::number(units::bytes((file.kind() == FileKind::Regular).then_some(file.size as f64))),
        units::timestamp(file.modified_at).into(),
        Cell::from(format!("{}{suffix}", file.path)).styled(style),
    ]
}
