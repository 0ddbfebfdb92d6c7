// What NVRTC gives a kernel without a header, for g++. Only what ruda uses is here.
struct Index { unsigned x; };
extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
unsigned long long shuffle(unsigned members, unsigned long long bits, unsigned gap);
unsigned short to_half(float);
float from_half(unsigned short);
#define ONE(name) float name##f(float); double name(double);
#define TWO(name) float name##f(float, float); double name(double, double);
ONE(floor) ONE(ceil) ONE(rint) ONE(sqrt) ONE(exp) ONE(expm1) ONE(log) ONE(log1p)
ONE(sin) ONE(cos) ONE(tanh) ONE(erf) ONE(fabs) TWO(pow) TWO(fmod) TWO(copysign)
}

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another
#define __umulhi(a, b) unsigned((unsigned long long)(a) * (b) >> 32)
#define __umul64hi(a, b) (unsigned long long)((unsigned __int128)(a) * (b) >> 64)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __uint_as_float(x) __builtin_bit_cast(float, x)

template <class T> T __shfl_xor_sync(unsigned members, T value, unsigned gap) {
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = shuffle(members, bits, gap);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> T atomicCAS(T *place, T expected, T value) {
    const T old = *place;
    if (old == expected) *place = value;
    return old;
}

// The entry point, the size of the kernel's one argument, and where its shared memory lies.
template <class T> T argument_of(void (*)(T));
#define EXPORT_KERNEL \
    extern "C" { \
    typedef decltype(argument_of(kernel)) Argument; \
    void enter(Argument *argument) { kernel(*argument); } \
    int argument_bytes = sizeof(Argument); \
    extern char __ehdr_start[] __attribute__((visibility("hidden"))); \
    extern char _end[] __attribute__((visibility("hidden"))); \
    char *image[2] = {__ehdr_start, _end}; \
    }
