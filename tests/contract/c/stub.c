/* Like the libcuda.so in a toolkit's stubs folder, or a driver from before CUDA 12. */
int cuInit(unsigned flags) {
  (void)flags;
  return RESULT;
}

int cuDriverGetVersion(int *version) {
  *version = 11080;
  return RESULT;
}
