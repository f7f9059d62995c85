//! Reads one profile of `~/.aws/config` and `~/.aws/credentials`, which the S3 library does not.

use std::collections::HashMap;
use std::path::PathBuf;

use sidelight_common::secret_file;

use crate::store::url::Environment;

pub(super) struct Profile(HashMap<String, String>);

impl Profile {
    pub(super) fn load(variable: Environment) -> Result<Self, String> {
        let name = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
        let mut settings = HashMap::new();
        for (setting, file) in [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
        {
            let usual = variable("HOME").map(|home| PathBuf::from(home).join(".aws").join(file));
            let Some(path) = variable(setting).map(PathBuf::from).or(usual.filter(|path| path.exists()))
            else {
                continue;
            };
            let mut is_inside = false;
            for line in secret_file::text(&path).map_err(|error| error.to_string())?.lines().map(str::trim) {
                if let Some((title, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                    is_inside = title.trim().trim_start_matches("profile ").trim() == name;
                } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside) {
                    let key = key.trim().to_lowercase();
                    // A secret may begin with the mark of a comment.
                    let value = if key == "aws_secret_access_key" { value.trim_start() } else { value };
                    let value = [" #", " ;"]
                        .iter()
                        .fold(value, |value, mark| value.split(mark).next().unwrap_or(value));
                    settings.insert(key, value.trim().to_owned());
                }
            }
        }
        Ok(Self(settings))
    }

    pub(super) fn get(&self, key: &str) -> Option<String> {
        self.0.get(key).filter(|value| !value.is_empty()).cloned()
    }
}
