// The one function of bcryptprimitives.dll that Rust's library calls, for a Wine without that DLL.
#include <stddef.h>

unsigned char SystemFunction036(void* data, unsigned long size);

__declspec(dllexport) int ProcessPrng(void* data, size_t size) {
  return SystemFunction036(data, (unsigned long)size);
}
