// The part of buffer.cpp's program that is compiled for per-thread default streams.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include <vmmpool.hpp>

vmmpool::buffer per_thread_buffer() { return vmmpool::buffer(512); }
