//! What a run's memory is made of.

use super::cgroup::{fields, number};
use super::{Cgroup, FdCache, Proc, Process, Reader};

pub(crate) const HUGE_PAGE_BYTES: u64 = 2 << 20;
/// With more processes than this, their shares of pages are not added up.
const MAX_PROCESSES: usize = 512;
/// Version 1 does not say how much of the kernel's memory only describes the page cache. That is under this share of it.
const CACHE_OVERHEAD_DIVISOR: u64 = 16;

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct MemoryUse {
    pub(crate) anonymous: u64,
    pub(crate) unreclaimable: u64,
    pub(crate) working_set: u64,
    /// What is charged beyond the working set.
    pub(crate) idle_cache: u64,
    pub(crate) swap: Option<u64>,
    /// The most that page faults can have brought in so far. Only its rise has a meaning.
    pub(crate) faulted: Option<u64>,
    /// In pages, so far.
    pub(crate) refaults: Option<u64>,
}

impl Cgroup {
    /// The kernel's high-water mark, with page cache.
    pub(crate) fn memory_peak(&self, reader: &mut Reader, cache: &mut FdCache) -> Option<u64> {
        number(match self {
            Self::V1 { memory, .. } => cache.text(reader, memory.as_ref()?, "memory.max_usage_in_bytes"),
            Self::V2 { directory, .. } => cache.text(reader, directory, "memory.peak"),
        })
    }

    /// Version 1 counts huge pages only for the whole host, so it goes by `host_huge_faults`.
    pub(crate) fn memory_use(&self, reader: &mut Reader, host_huge_faults: u64) -> Option<MemoryUse> {
        match self {
            Self::V1 { memory, .. } => {
                let total = number(reader.text(memory.as_ref()?, "memory.usage_in_bytes"))?;
                parse_v1(reader.text(memory.as_ref()?, "memory.stat")?, total, host_huge_faults)
            }
            Self::V2 { directory, .. } => {
                let swap = number(reader.text(directory, "memory.swap.current"));
                Some(MemoryUse { swap, ..parse_v2(reader.text(directory, "memory.stat")?)? })
            }
        }
    }

    /// The times so far that it had to give memory back at its limit.
    pub(crate) fn limit_hits(&self, reader: &mut Reader) -> Option<u64> {
        match self {
            // With a limit on memory and swap together, that one is met first.
            Self::V1 { memory, .. } => sum(["memory.failcnt", "memory.memsw.failcnt"]
                .map(|name| number(reader.text(memory.as_ref()?, name)))),
            Self::V2 { directory, .. } => {
                sum(fields(reader.text(directory, "memory.events"), ["high", "max"]))
            }
        }
    }
}

fn parse_v1(stat: &str, total: u64, huge_faults: u64) -> Option<MemoryUse> {
    let get = |key| fields(Some(stat), [key])[0];
    let (anonymous, cache) = (get("total_rss")?, get("total_cache")?);
    let (active, inactive) = (get("total_active_file")?, get("total_inactive_file")?);
    let kernel =
        total.saturating_sub(anonymous).saturating_sub(cache).saturating_sub(cache / CACHE_OVERHEAD_DIVISOR);
    // Shared memory, tmpfs and locked files count as cache, and are on neither of its lists.
    let pinned = cache.saturating_sub(active).saturating_sub(inactive);
    let unreclaimable = anonymous.saturating_add(pinned).saturating_add(kernel);
    let refaults = sum([get("total_workingset_refault_file"), get("total_workingset_refault_anon")]);
    Some(MemoryUse {
        anonymous,
        unreclaimable,
        working_set: unreclaimable.saturating_add(active),
        idle_cache: total.saturating_sub(unreclaimable).saturating_sub(active),
        swap: get("total_swap"),
        faulted: faulted(get("total_pgfault"), huge_faults),
        refaults: refaults.or(get("total_pgmajfault")),
    })
}

fn parse_v2(stat: &str) -> Option<MemoryUse> {
    let get = |key| fields(Some(stat), [key])[0];
    let (anonymous, active, inactive) = (get("anon")?, get("active_file")?, get("inactive_file")?);
    let pinned = get("file")?.saturating_sub(active).saturating_sub(inactive);
    let kernel =
        sum(["kernel_stack", "pagetables", "percpu", "sock", "vmalloc", "slab_unreclaimable"].map(get));
    let unreclaimable = anonymous.saturating_add(pinned).saturating_add(kernel.unwrap_or(0));
    Some(MemoryUse {
        anonymous,
        unreclaimable,
        working_set: unreclaimable.saturating_add(active),
        idle_cache: inactive.saturating_add(get("slab_reclaimable").unwrap_or(0)),
        swap: None,
        faulted: faulted(get("pgfault"), get("thp_fault_alloc").unwrap_or(0)),
        refaults: sum(["workingset_refault", "workingset_refault_file", "workingset_refault_anon"].map(get)),
    })
}

fn faulted(faults: Option<u64>, huge_faults: u64) -> Option<u64> {
    let small = faults?.saturating_mul(rustix::param::page_size() as u64);
    Some(small.saturating_add(huge_faults.saturating_mul(HUGE_PAGE_BYTES)))
}

fn sum<const N: usize>(parts: [Option<u64>; N]) -> Option<u64> {
    parts.into_iter().flatten().reduce(u64::saturating_add)
}

/// The bytes after `key`, in a file of lines like `MemTotal:  4 kB`.
pub(super) fn kibibytes(text: &str, key: &str) -> Option<u64> {
    let digits =
        text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')?.split_whitespace().next());
    Some(number(digits)?.saturating_mul(1024))
}

impl Proc {
    /// That of a process and its descendants, each with its share of the pages that it has in common with others.
    /// The kernel walks their page tables for it, which takes time in proportion to their size.
    pub(crate) fn memory_use(&self, first: &Process, reader: &mut Reader) -> Option<MemoryUse> {
        let (mut pids, mut sum) = (Vec::new(), MemoryUse::default());
        self.walk_tree(first, reader, |pid| pids.push(pid))?
            .rss_bytes
            .filter(|_| pids.len() <= MAX_PROCESSES)?;
        for pid in pids {
            let text = match reader.bytes(&self.directory(pid).join("smaps_rollup")) {
                Ok(text) => String::from_utf8_lossy(text),
                // A descendant may have exited.
                Err(error) if pid != first.pid && error.kind() != std::io::ErrorKind::PermissionDenied => {
                    continue;
                }
                Err(_) => return None,
            };
            let get = |key| kibibytes(&text, key).unwrap_or(0);
            sum.working_set = sum.working_set.saturating_add(get("Pss"));
            sum.unreclaimable = sum.unreclaimable.saturating_add(get("Pss").saturating_sub(get("Pss_File")));
            sum.swap = Some(sum.swap.unwrap_or(0).saturating_add(get("SwapPss")));
        }
        Some(sum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_cannot_be_given_back_and_idle_cache_can() {
        let v1 = "total_cache 2500\ntotal_rss 100\ntotal_swap 7\ntotal_pgmajfault 3\ntotal_inactive_file 900\ntotal_active_file 100\n";
        let v2 = "anon 100\nfile 2500\ninactive_file 900\nactive_file 100\nslab_reclaimable 50\nworkingset_refault_file 3\n";
        for found in [parse_v1(v1, 2650, 0).unwrap(), parse_v2(v2).unwrap()] {
            let figures = (found.unreclaimable, found.working_set, found.idle_cache, found.refaults);
            assert_eq!(figures, (1600, 1700, 950, Some(3)));
        }
        assert_eq!(parse_v2("anon 100\n"), None);
    }
}
