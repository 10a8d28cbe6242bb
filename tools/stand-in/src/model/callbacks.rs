//! The driver's own threads, which run host functions and user objects' destructors.

use std::ffi::c_void;

use super::{CALLBACK_NEWS, Driver, lock, wait_for_news};
use crate::entry::thread;
use crate::time::{Clock, Line, Timelines};

#[derive(Clone, Copy)]
pub struct Callback {
    pub function: extern "C" fn(*mut c_void),
    pub data: usize,
}

struct Job {
    callback: Callback,
    after: Clock,
    /// The stream that a host function holds up.
    blocks: Option<Line>,
}

#[derive(Default)]
struct Queue {
    jobs: Vec<Job>,
    has_thread: bool,
    is_running: bool,
}

const HOST_FUNCTIONS: usize = 0;
const DESTRUCTORS: usize = 1;

/// Two queues, so that a host function used as a gate holds up no destructor.
#[derive(Default)]
pub struct Callbacks([Queue; 2]);

impl Queue {
    fn due(&self, time: &Timelines) -> Option<usize> {
        self.jobs.iter().position(|job| job.after.is_complete(time))
    }
}

impl Callbacks {
    pub fn destructors_to_come(&self) -> usize {
        self.0[DESTRUCTORS].jobs.len() + usize::from(self.0[DESTRUCTORS].is_running)
    }
}

impl Driver {
    pub(super) fn schedule(&mut self, callback: Callback, after: Clock, blocks: Option<Line>) {
        let index = if blocks.is_some() { HOST_FUNCTIONS } else { DESTRUCTORS };
        let queue = &mut self.callbacks.0[index];
        queue.jobs.push(Job { callback, after, blocks });
        if !std::mem::replace(&mut queue.has_thread, true) {
            let spawned =
                std::thread::Builder::new().name("cudasim".into()).spawn(move || serve(index));
            if let Err(error) = spawned {
                stop!("cannot start a thread for callbacks: {error}");
            }
        }
        self.wake_callbacks();
    }

    /// To be called whenever work may have completed.
    pub fn wake_callbacks(&mut self) {
        self.exchange_progress();
        if self.callbacks.0.iter().any(|queue| queue.due(&self.time).is_some()) {
            CALLBACK_NEWS.notify_all();
        }
    }
}

fn serve(index: usize) {
    thread::become_callback_thread();
    let mut driver = lock();
    loop {
        let Some(position) = driver.callbacks.0[index].due(&driver.time) else {
            driver = wait_for_news(driver);
            continue;
        };
        let job = driver.callbacks.0[index].jobs.remove(position);
        // That it runs tells the host that the work before it is complete.
        job.after.query(&mut driver.time);
        driver.callbacks.0[index].is_running = true;
        drop(driver);
        (job.callback.function)(job.callback.data as *mut c_void);
        driver = lock();
        driver.callbacks.0[index].is_running = false;
        if let Some(line) = job.blocks {
            driver.time.unblock(line);
        }
        CALLBACK_NEWS.notify_all();
    }
}

pub fn wait_for_callbacks() {
    let mut driver = lock();
    while driver
        .callbacks
        .0
        .iter()
        .any(|queue| queue.is_running || queue.due(&driver.time).is_some())
    {
        driver = wait_for_news(driver);
    }
}
