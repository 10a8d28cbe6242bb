/* With RUNTIME, a runtime whose calls all fail in a way of their own. Without, a plug-in that uses
 * it. */
enum { ITS_OWN_ERROR = 12 };

#ifdef RUNTIME
int cudaDeviceSynchronize(void) { return ITS_OWN_ERROR; }
int cudaDeviceReset(void) { return ITS_OWN_ERROR; }
#else
int cudaDeviceSynchronize(void);
int main(void) { return cudaDeviceSynchronize() != ITS_OWN_ERROR; }
#endif
