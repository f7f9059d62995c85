//! Checks a selector, and resolves its frameworks against the store.

use std::collections::HashSet;

use sidelight_proto::v1::Selector;

use crate::model::selection::{fields, value_count};
use crate::model::{CallError, Caller, Selection};
use crate::store::Store;

const MAX_VALUES: usize = 1000;
/// Mesos's ids stop at 255 bytes. Names and labels can be longer.
const MAX_VALUE_BYTES: usize = 4096;

pub(crate) fn check(selector: &Selector) -> Result<(), CallError> {
    let count = value_count(selector);
    if count > MAX_VALUES {
        return Err(CallError::invalid_argument(format!(
            "the selector has {count} values and the limit is {MAX_VALUES}; split the request"
        )));
    }
    for (name, values) in fields(selector) {
        if values.iter().any(String::is_empty) {
            return Err(CallError::invalid_argument(format!(
                "the selector's {name} is empty; give it a value or leave it out"
            )));
        }
        if values.iter().any(|value| value.len() > MAX_VALUE_BYTES) {
            return Err(CallError::invalid_argument(format!(
                "the selector's {name} is over {MAX_VALUE_BYTES} bytes long; select by another field"
            )));
        }
    }
    Ok(())
}

impl Selection {
    pub(crate) async fn new(
        selector: Option<Selector>,
        caller: &Caller,
        store: &Store,
    ) -> Result<Self, CallError> {
        let selector = selector.unwrap_or_default();
        check(&selector)?;
        let framework_names = store.unknown_framework_ids(selector.framework.clone()).await?;
        let (token_scope, mut reached) = (caller.token_scope(), HashSet::new());
        if let Some(token_scope) = &token_scope {
            reached.extend(token_scope.framework_ids.iter().cloned());
            reached.extend(store.frameworks_of(token_scope.principals.clone()).await?);
        }
        Ok(Self { selector, framework_names, token_scope, visible_frameworks: reached.into() })
    }

    /// The same selection now. A value that has turned out to be a framework's id no longer matches names.
    pub(crate) async fn renewed(&self, store: &Store) -> Result<Self, CallError> {
        let framework_names = store.unknown_framework_ids(self.framework_names.clone()).await?;
        Ok(Self { framework_names, ..self.clone() })
    }
}
