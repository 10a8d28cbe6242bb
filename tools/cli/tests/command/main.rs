//! Tests of the `vmmpool` command, and of the files that the library writes for it.
//! They need the library and the stand-in: run them with `make test-cli`.

mod containers;
mod doctor;
mod fuzz;
mod heap_lines;
mod heaps;
mod limits;
mod pickles;
mod profiles;
mod ranks;
mod recording;
mod released;
mod replay;
mod report;
mod rmm_logs;
mod sleep;
mod snapshots;
mod states;
mod support;
mod traces;
mod untrusted_text;
mod verdicts;
