//! Tests of the `vmmpool` command, and of the files that the library writes for it.
//! They need the library and the stand-in: run them with `make test-cli`.

mod doctor;
mod fuzz;
mod heap_lines;
mod heaps;
mod pickles;
mod recording;
mod released;
mod replay;
mod report;
mod sleep;
mod snapshots;
mod support;
mod traces;
