//! A stream-aware CUDA memory pool that closes holes by moving pages.
