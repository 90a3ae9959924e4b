// Kernels with known faults, and one without. The report must tell them apart on each architecture,
// or else a change in NVIDIA's tools has blinded it.
template <class T>
__device__ void divide_each(T* x, int n) {
  for (int i = 0; i < n; ++i) x[i] /= x[i + n];
}

extern "C" {

__global__ void divides_ints_in_a_loop(int* x, int n) { divide_each(x, n); }
__global__ void divides_longs_in_a_loop(long long* x, int n) { divide_each(x, n); }
__global__ void divides_floats_in_a_loop(float* x, int n) { divide_each(x, n); }

__global__ void uses_local_memory(const int* x, int* out) {
  int counts[64] = {};
  for (int i = 0; i < 1000; ++i) ++counts[x[i] & 63];
  *out = counts[*x & 63];
}
}
