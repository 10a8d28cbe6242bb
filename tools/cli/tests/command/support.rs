//! What the tests share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use vmmpool_cli::input::{self, Input};
use vmmpool_cli::trace::Trace;

pub const MIB: u64 = 1 << 20;
pub const VMMPOOL: &str = env!("CARGO_BIN_EXE_vmmpool");

pub fn release() -> &'static Path {
    Path::new(VMMPOOL).parent().unwrap()
}

pub fn project() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

pub fn parse(bytes: impl AsRef<[u8]>) -> Result<Vec<Trace>, String> {
    let input = input::parse(bytes.as_ref(), 0).and_then(|input| match input {
        Input::Snapshot(_) => Ok(Vec::new()),
        other => other.history(),
    });
    input.map_err(|error| format!("{error:#}"))
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// An empty folder for one test, where its commands run.
pub struct Folder(pub PathBuf);

pub struct Ran {
    /// `None` after a signal.
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Folder {
    pub fn new() -> Self {
        let test = std::thread::current().name().unwrap().replace("::", "-");
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test);
        let _ = fs::remove_dir_all(&path);
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.join(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.join(name)).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
        let mut names: Vec<_> = fs::read_dir(&self.0).unwrap().flatten().map(name).collect();
        names.sort();
        names
    }

    /// Runs a program with the given `NAME=VALUE` words in its environment, and no other setting.
    pub fn run(&self, command: &mut Command, settings: &str) -> Ran {
        for (name, _) in std::env::vars() {
            if name.starts_with("VMMPOOL") || name.starts_with("CUDASIM") {
                command.env_remove(name);
            }
        }
        command.envs(settings.split_whitespace().map(|word| word.split_once('=').unwrap()));
        let output = command.current_dir(&self.0).stdin(Stdio::null()).output();
        let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ran { code: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
    }

    pub fn vmmpool(&self, settings: &str, arguments: &str) -> Ran {
        self.run(Command::new(VMMPOOL).args(arguments.split(' ')), settings)
    }

    /// Runs Python statements that write files. They may use the names in `snapshot.py`.
    pub fn python(&self, script: &str) {
        let script = format!("import json, pickle\n{}\n{script}", include_str!("snapshot.py"));
        self.run(Command::new("python3").args(["-c", &script]), "").exits(0);
    }

    /// Runs Python statements after those of `host.py`: a job on the pool and the stand-in.
    pub fn host(&self, settings: &str, script: &str) -> Ran {
        let script = format!("{}\n{script}", include_str!("host.py"));
        self.run(Command::new("python3").args(["-c", &script]).arg(release()), settings)
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}\n{}", self.out, self.err);
        self
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

/// Pickles a Python expression, which may use the names in `snapshot.py`.
pub fn pickle(expression: &str, protocol: u8) -> Vec<u8> {
    let script = format!(
        "import pickle, sys\n{}\nsys.stdout.buffer.write(pickle.dumps({expression}, {protocol}))",
        include_str!("snapshot.py")
    );
    let output = Command::new("python3").args(["-c", &script]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
