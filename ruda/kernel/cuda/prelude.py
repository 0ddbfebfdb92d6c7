"""The CUDA C that every kernel starts with: dtypes, element-wise ops and reductions in a team.

It includes no header, so NVRTC alone compiles it. Each op gives what NumPy's gives.
"""

PRELUDE = r"""
typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

#define DEVICE __device__ __forceinline__
// The limit keeps a kernel's registers few enough for the largest block.
#define KERNEL(count) extern "C" __global__ __launch_bounds__(1024) void kernel(Words<count> words)
#define EACH(i, count) \
    for (int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); \
         i += int64(gridDim.x) * blockDim.x)

// Addresses, sizes and the bits of floats. They are passed by value, so a launch uploads nothing.
template <int count> struct Words { int64 at[count]; };
DEVICE float64 real(int64 bits) { return __longlong_as_double(bits); }

// n / d without a division, for n below half of its type's range. The host gets the rest from d.
DEVICE uint32 quotient(uint32 n, uint32 magic, uint32 shift) {
    return (__umulhi(n, magic) + n) >> shift;
}
DEVICE uint64 quotient(uint64 n, uint64 magic, uint64 shift) {
    return (__umul64hi(n, magic) + n) >> shift;
}

// Its alignment lets one instruction move it.
template <class T, int lanes> struct alignas(sizeof(T) * lanes) Vector { T at[lanes]; };
template <int lanes, class T> DEVICE bool is_aligned(const T *start) {
    return uint64(start) % sizeof(Vector<T, lanes>) == 0;
}

// Half precision is only stored; arithmetic on it is done in float32.
struct float16 {
    uint16 bits;
    float16() = default;
    DEVICE explicit float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    DEVICE operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};
struct bfloat16 {
    uint16 bits;
    bfloat16() = default;
    DEVICE explicit bfloat16(float x) {  // to nearest even; NaN must not carry into the sign
        const uint32 all = __float_as_uint(x);
        bits = x == x ? (all + (all >> 16 & 1) + 0x7FFF) >> 16 : 0x7FC0;
    }
    DEVICE operator float() const { return __uint_as_float(uint32(bits) << 16); }
};

namespace op {
#define UNARY(name, result) template <class T> DEVICE T name(T a) { return T(result); }
#define BINARY(name, result) template <class T> DEVICE T name(T a, T b) { return T(result); }
#define COMPARE(name, sign) template <class T> DEVICE bool name(T a, T b) { return a sign b; }
// Integers wrap around, which C promises only for unsigned ones.
#define ARITHMETIC(name, sign) \
    BINARY(name, uint64(a) sign uint64(b)) \
    DEVICE float name(float a, float b) { return a sign b; } \
    DEVICE double name(double a, double b) { return a sign b; }
#define LIBRARY(name) \
    DEVICE float name(float a) { return ::name##f(a); } \
    DEVICE double name(double a) { return ::name(a); }

LIBRARY(floor) LIBRARY(ceil) LIBRARY(rint) LIBRARY(sqrt) LIBRARY(exp) LIBRARY(expm1)
LIBRARY(log) LIBRARY(log1p) LIBRARY(sin) LIBRARY(cos) LIBRARY(tanh) LIBRARY(erf)
ARITHMETIC(add, +) ARITHMETIC(subtract, -) ARITHMETIC(multiply, *)
COMPARE(equal, ==) COMPARE(not_equal, !=) COMPARE(less, <) COMPARE(less_equal, <=)
BINARY(divide, a / b)
BINARY(maximum, a > b || a != a ? a : b)
BINARY(minimum, a < b || a != a ? a : b)
BINARY(bitwise_and, a & b) BINARY(bitwise_or, a | b) BINARY(bitwise_xor, a ^ b)
BINARY(left_shift, uint64(b) < sizeof(T) * 8 ? uint64(a) << b : 0)
BINARY(right_shift, uint64(b) < sizeof(T) * 8 ? a >> b : a < T(0) ? -1 : 0)
UNARY(negative, 0 - uint64(a))
UNARY(abs, a < T(0) ? negative(a) : a)
UNARY(sign, a > T(0) ? T(1) : a < T(0) ? T(-1) : a == a ? T(0) : a)
UNARY(invert, ~a)
DEVICE bool invert(bool a) { return !a; }
template <class T> DEVICE T where(bool condition, T a, T b) { return condition ? a : b; }

template <class T> DEVICE bool has_other_sign(T rest, T b) {
    return rest != T(0) && (rest < T(0)) != (b < T(0));
}
template <class T> DEVICE T remainder(T a, T b) {
    const T rest = b == T(0) || (b < T(0) && b == T(-1)) ? T(0) : T(a % b);
    return has_other_sign(rest, b) ? T(rest + b) : rest;
}
template <class T> DEVICE T floor_divide(T a, T b) {
    if (b == T(0)) return T(0);
    if (b < T(0) && b == T(-1)) return negative(a);
    return T(a / b - has_other_sign(T(a % b), b));
}
template <class T> DEVICE T power(T a, T b) {
    if (b < T(0) && a != T(1) && a != T(-1)) return T(0);
    uint64 result = 1, square = uint64(a);
    for (uint64 left = uint64(b); left; left >>= 1, square *= square) {
        if (left & 1) result *= square;
    }
    return T(result);
}

#define FOR_FLOATS(T, f) \
    DEVICE T negative(T a) { return -a; } \
    DEVICE T abs(T a) { return ::fabs##f(a); } \
    DEVICE T power(T a, T b) { return ::pow##f(a, b); } \
    DEVICE T remainder(T a, T b) { \
        const T rest = ::fmod##f(a, b); \
        return rest == 0 ? ::copysign##f(T(0), b) : has_other_sign(rest, b) ? rest + b : rest; \
    } \
    DEVICE T floor_divide(T a, T b) { \
        if (b == 0) return a / b; \
        const T rest = ::fmod##f(a, b), near = (a - rest) / b - T(has_other_sign(rest, b)); \
        if (near == 0) return ::copysign##f(T(0), a / b); \
        return floor(near) + T(near - floor(near) > T(0.5)); \
    }
FOR_FLOATS(float, f) FOR_FLOATS(double, )
}

// Combines the values of a team: a power of two of adjacent threads, which is the whole block if
// it is more than a warp. Every member gets the same result, added up in a fixed order.
template <class T, class Combine> DEVICE T across(T value, uint32 team, Combine combine) {
    const uint32 lane = threadIdx.x % 32;
    const uint32 members = team < 32 ? ((1u << team) - 1) << (lane & ~(team - 1)) : ~0u;
    for (uint32 gap = 1; gap < team && gap < 32; gap *= 2) {
        const T other = T(__shfl_xor_sync(members, +value, gap));
        value = lane & gap ? combine(other, value) : combine(value, other);
    }
    if (team <= 32) return value;
    __shared__ T of_warp[32];
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (uint32 warp = 1; warp < team / 32; ++warp) value = combine(value, of_warp[warp]);
    __syncthreads();
    return value;
}
#define ACROSS(name, T, value) across(value, team, [](T a, T b) { return op::name(a, b); })
"""
