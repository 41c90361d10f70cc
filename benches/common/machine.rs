//! Cores, CPU time and resident memory, as Linux reports them.

use std::fs;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub const MIB: f64 = 1_048_576.0;

/// The ids of a process's threads.
pub fn threads(pid: u32) -> Result<Vec<u32>> {
    let entries = fs::read_dir(format!("/proc/{pid}/task"))
        .with_context(|| format!("process {pid} has ended"))?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().parse()?)).collect()
}

pub fn current_thread() -> Result<u32> {
    let link = fs::read_link("/proc/thread-self").context("the benchmarks need Linux's /proc")?;
    Ok(link.file_name().context("no thread id")?.to_string_lossy().parse()?)
}

/// The CPU time of these threads, to the nanosecond once they have gone to sleep.
pub fn cpu_time(threads: &[u32]) -> Result<Duration> {
    let mut nanoseconds = 0;
    for thread in threads {
        let line = fs::read_to_string(format!("/proc/{thread}/task/{thread}/schedstat"))
            .with_context(|| format!("cannot read the CPU time of thread {thread}"))?;
        nanoseconds += line.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanoseconds))
}

pub fn resident_bytes(pid: u32) -> Result<f64> {
    status_bytes(pid, "VmRSS")
}

pub fn peak_resident_bytes(pid: u32) -> Result<f64> {
    status_bytes(pid, "VmHWM")
}

fn status_bytes(pid: u32, field: &str) -> Result<f64> {
    let value = proc_field(&format!("/proc/{pid}/status"), field)?;
    Ok(value.trim_end_matches(" kB").parse::<f64>()? * 1024.0)
}

/// The first `name: value` line of a file in /proc.
pub fn proc_field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let field = text
        .lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(found, _)| found.trim() == name);
    Ok(field.with_context(|| format!("{path} has no {name}"))?.1.trim().to_owned())
}

/// One core for what is measured, and another for the load and everything else.
pub struct Cores {
    pub all: Vec<usize>,
    pub measured: usize,
    pub load: usize,
}

impl Cores {
    pub fn choose() -> Result<Self> {
        let list = proc_field("/proc/self/status", "Cpus_allowed_list")
            .context("the benchmarks need Linux")?;
        let mut all = Vec::new();
        for range in list.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            all.extend(first.parse::<usize>()?..=last.parse()?);
        }
        ensure!(all.len() >= 2, "the benchmarks need two cores, and have only core {list}");
        // Linux numbers a core's two hardware threads either side by side or half the list apart.
        Ok(Self { load: all[0], measured: all[all.len() - 1], all })
    }

    /// Gives these cores to whatever `start` starts, and then puts this thread on the load's core.
    pub fn start_on<T>(&self, cores: &[usize], start: impl FnOnce() -> T) -> Result<T> {
        let this_thread = [current_thread()?];
        pin(&this_thread, cores)?;
        let started = start();
        pin(&this_thread, &[self.load])?;
        Ok(started)
    }
}

/// Keeps these threads, and whatever they start, on these cores.
pub fn pin(threads: &[u32], cores: &[usize]) -> Result<()> {
    for &thread in threads {
        set_affinity(thread, cores)
            .with_context(|| format!("cannot pin thread {thread} to {cores:?}"))?;
    }
    Ok(())
}

#[cfg(target_os = "linux")]
fn set_affinity(thread: u32, cores: &[usize]) -> io::Result<()> {
    // SAFETY: all zeros is the empty set, and the size given is the set's own.
    let status = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        cores.iter().for_each(|&core| libc::CPU_SET(core, &mut set));
        libc::sched_setaffinity(thread as libc::pid_t, size_of_val(&set), &set)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(not(target_os = "linux"))]
fn set_affinity(_: u32, _: &[usize]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
