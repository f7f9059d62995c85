//! `ListFiles`: one directory of a run's sandbox, as its sidecar sees it.

use std::sync::Arc;

use sidelight_proto::ingest::v1::ListDirectory;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::v1::{ListFilesRequest, ListFilesResponse};

use super::OutputQueries;
use super::agent_watch::AgentWatch;
use super::choose::{RunRequest, choose};
use super::file::invalid_answer;
use crate::model::{CallError, Caller, Selection, check_path, paging};

const PAGE_SIZE: usize = 1000;

pub(crate) async fn list_files(
    service: &Arc<OutputQueries>,
    caller: &Caller,
    request: ListFilesRequest,
) -> Result<ListFilesResponse, CallError> {
    let _permit = service.output.admit(caller)?;
    super::unless_stopping(&service.shutdown, list(service, caller, request)).await
}

async fn list(
    service: &Arc<OutputQueries>,
    caller: &Caller,
    request: ListFilesRequest,
) -> Result<ListFilesResponse, CallError> {
    let ListFilesRequest { selector, path, page_size, page_token } = request;
    if !path.is_empty() {
        check_path(&path)?;
    }
    let mut selection = Selection::new(selector, caller, &service.store).await?;
    // Later pages stay with the first page's run, even if the task has been tried again since.
    let mut after = String::new();
    if let Some((container_id, name)) = paging::parse_token::<(String, String)>(&page_token)? {
        (selection.selector.run, after) = (vec![container_id], name);
    }
    let wanted = RunRequest { selection, ..RunRequest::default() };
    let attempt = choose(service, &wanted).await?.map_err(|_| super::no_run())?;
    super::readable(service, &attempt.run)?;

    let limit = paging::size(page_size, PAGE_SIZE, PAGE_SIZE);
    let action = Action::List(ListDirectory { after, limit: limit as u32 });
    let mut agent_watch = AgentWatch::new(service, attempt.run.key()).await?;
    let Answer::Listing(mut listing) = agent_watch.ask(&attempt.run.record, &path, action).await? else {
        return Err(invalid_answer());
    };
    let fitting = paging::fitting(&listing.files, limit);
    let has_more = listing.more || fitting < listing.files.len();
    listing.files.truncate(fitting);
    let last_name = listing.files.last().filter(|_| has_more).and_then(|file| file.path.rsplit('/').next());
    let next_page_token = last_name.map(|name| paging::token(&(&attempt.run.record.container_id, name)));
    Ok(ListFilesResponse {
        source: Some(attempt.source(&path)),
        next_page_token: next_page_token.unwrap_or_default(),
        files: listing.files,
    })
}
