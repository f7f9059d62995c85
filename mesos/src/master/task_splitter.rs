//! Cuts the tasks out of the `SUBSCRIBED` record while it arrives.
//!
//! A large cluster's record is hundreds of megabytes, nearly all of it tasks. Each can be read by itself, so the
//! whole text is never held.

/// The keys that lead to the lists of tasks.
const PATH: [&[u8]; 3] = [b"subscribed", b"get_state", b"get_tasks"];
/// Those of its lists that [`super::Snapshot`] reads.
const LISTS: [&[u8]; 3] = [b"tasks", b"completed_tasks", b"unreachable_tasks"];
/// The depth of brackets within one of those lists.
const LIST_DEPTH: usize = PATH.len() + 2;

#[derive(Default)]
pub(super) struct TaskSplitter {
    /// The record so far, with the lists empty.
    rest: Vec<u8>,
    /// The task that has begun.
    task: Vec<u8>,
    depth: usize,
    /// So many of the open brackets are on the way to a list.
    depth_on_path: usize,
    in_string: bool,
    is_escaped: bool,
}

impl TaskSplitter {
    /// Takes the record's next bytes, and adds the text of each task that they complete.
    pub(super) fn push(&mut self, bytes: &[u8], tasks: &mut Vec<Vec<u8>>) {
        for &byte in bytes {
            let (was_in_list, was_in_string) = (self.depth_on_path == LIST_DEPTH, self.in_string);
            let depth_before = self.depth;
            self.in_string ^= byte == b'"' && !self.is_escaped;
            self.is_escaped = self.in_string && byte == b'\\' && !self.is_escaped;
            match byte {
                b'{' | b'[' if !was_in_string => self.open(),
                b'}' | b']' if !was_in_string => {
                    self.depth = self.depth.saturating_sub(1);
                    self.depth_on_path = self.depth_on_path.min(self.depth);
                }
                _ => {}
            }
            if !was_in_list || self.depth < LIST_DEPTH {
                self.rest.push(byte);
            } else if depth_before.max(self.depth) > LIST_DEPTH {
                self.task.push(byte);
                if self.depth == LIST_DEPTH {
                    tasks.push(self.task.clone());
                    self.task.clear();
                }
            }
        }
    }

    /// The record without its tasks.
    pub(super) fn finish(self) -> Vec<u8> {
        self.rest
    }

    fn open(&mut self) {
        if self.depth == self.depth_on_path && self.depth < LIST_DEPTH {
            let key = self.rest.rsplit(|byte| *byte == b'"').nth(1).unwrap_or_default();
            let leads_on = match self.depth.checked_sub(1).map(|step| PATH.get(step)) {
                None => true,
                Some(Some(step)) => key == *step,
                Some(None) => LISTS.contains(&key),
            };
            self.depth_on_path += usize::from(leads_on);
        }
        self.depth += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_are_cut_out_wherever_the_bytes_are_split() {
        let tasks = [r#"{"name":"a}]\"\\","statuses":[{"x":[]}]}"#, r#"{"name":"tasks"}"#, "{}"];
        let record = |[a, b, c]: [&str; 3], comma: &str| {
            format!(
                r#"{{"tasks":[{{"k":1}}],"subscribed": {{"get_state":{{"get_tasks":{{"pending_tasks":[{{"k":2}}],
                "tasks" : [{a}{comma}{b}],"completed_tasks":[{c}]}},"get_agents":{{"tasks":[{{"k":3}}]}}}}}}}}"#
            )
        };
        let whole = record(tasks, " , ");
        for size in 1..whole.len() {
            let (mut splitter, mut found) = (TaskSplitter::default(), Vec::new());
            whole.as_bytes().chunks(size).for_each(|bytes| splitter.push(bytes, &mut found));
            assert_eq!(found, tasks.map(str::as_bytes));
            assert_eq!(String::from_utf8(splitter.finish()).unwrap(), record([""; 3], ""));
        }
    }
}
