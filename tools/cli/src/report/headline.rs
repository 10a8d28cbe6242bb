//! Chooses the one frame that stands for a call stack.

use std::rc::Rc;

/// Whose code a frame is, the most telling first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Author {
    User,
    /// The backward pass has no Python frames, but its node names the operation.
    BackwardNode,
    /// An installed package, which is the program itself if nothing else is.
    Package,
    /// `python -c`, but also the methods that `dataclasses` writes.
    Unnamed,
    PyTorch,
    /// The standard library, `runpy` among it.
    Python,
    Native,
    /// The allocator, and the code that took the stack.
    Recorder,
}

/// The innermost frame of the most telling author. Each is `file:line name`.
pub fn of(frames: &[Rc<str>]) -> &str {
    frames.iter().min_by_key(|frame| author(frame)).map_or("", |frame| frame)
}

fn author(frame: &str) -> Author {
    let path = format!("/{}", frame.replace('\\', "/"));
    let has = |parts: &[&str]| parts.iter().any(|part| path.contains(part));
    if has(&["autograd::generated::", "autograd::engine::"]) && has(&["Backward"]) {
        Author::BackwardNode
    } else if has(&["/<string>:"]) {
        Author::Unnamed
    } else if has(&["/<frozen ", "/runpy.py:"]) {
        Author::Python
    } else if has(&["/<eval_with_key>", "/torchinductor_", "-packages/torch/"]) {
        Author::PyTorch
    } else if !has(&[".py:", "/<"]) {
        let records =
            has(&["unwind", "CapturedTraceback", "gather", "c10::", "CUDACachingAllocator"]);
        if records { Author::Recorder } else { Author::Native }
    } else if has(&["/site-packages/", "/dist-packages/"]) {
        Author::Package
    } else if is_in_pytorchs_source(&path) {
        Author::PyTorch
    } else if has(&["/lib/python3", "/lib64/python3", "/Lib/"]) {
        Author::Python
    } else {
        Author::User
    }
}

/// A user's folder may be called `torch` too, so what follows must be one of PyTorch's own names.
fn is_in_pytorchs_source(path: &str) -> bool {
    const PARTS: [&str; 13] = [
        "_",
        "amp/",
        "ao/",
        "autograd/",
        "cuda/",
        "distributed/",
        "functional.py",
        "fx/",
        "jit/",
        "multiprocessing/",
        "nn/",
        "optim/",
        "utils/",
    ];
    path.split("/torch/").skip(1).any(|rest| PARTS.iter().any(|part| rest.starts_with(part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_frame_wins_over_those_after_it_wherever_they_stand() {
        let ranks: [&[&str]; 5] = [
            &[
                "train.py:4 step",
                "/home/me/torch/train.py:4 step",
                "<ipython-input-3>:1 <module>",
                "C:\\me\\a.py:1 f",
            ],
            &["/env/lib/python3.11/site-packages/vllm/worker.py:9 load"],
            &[
                "/env/lib/python3.11/site-packages/torch/nn/modules/linear.py:125 forward",
                "C:\\Python\\Lib\\site-packages\\torch\\_tensor.py:5 backward",
                "/opt/pytorch/torch/nn/functional.py:7 gelu",
                "/tmp/torchinductor_me/ab/cab.py:40 call",
                "<eval_with_key>.3:8 forward",
            ],
            &["<frozen runpy>:88 _run_code", "/usr/lib/python3.10/contextlib.py:79 inner"],
            &["??:0 torch::unwind::unwind()"],
        ];
        for (rank, winners) in ranks.iter().enumerate() {
            for winner in *winners {
                let losers = ranks[rank + 1..].concat();
                let stack = [&losers[..], &[winner], &losers].concat();
                assert_eq!(of(&stack.into_iter().map(Rc::from).collect::<Vec<_>>()), *winner);
            }
        }
    }
}
