// Elementary functions of doubles that give the same bits on every CPU and with every C library.
// They use only operations that IEEE 754 rounds exactly, and are good to a few units in the last place.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace forerun::numerics {

// Past 2^52 a double has no fraction, so adding this rounds to the nearest integer.
constexpr double kRounder = 0x1.8p52;
// The first part has so few bits that a multiple of it is exact.
constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The sum of x^i * coefficient(i), for i below kTerms.
template <int kTerms, class Coefficient>
constexpr double series(double x, Coefficient coefficient) {
  constexpr double kLast = coefficient(0);
  if constexpr (kTerms == 1)
    return kLast;
  else
    return kLast + x * series<kTerms - 1>(x, [](int i) { return Coefficient()(i + 1); });
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// Exactly 0 below -708, where the result would be subnormal.
inline double exp(double x) {
  const double rounded = x * 0x1.71547652b82fep0 + kRounder, n = rounded - kRounder;
  const double near_one = series<14>(x - n * kLn2High - n * kLn2Low, [](int i) { return 1 / factorial(i); });
  const double found = near_one * std::bit_cast<double>((std::bit_cast<uint64_t>(rounded) + 1023) << 52);
  return x < -708 ? 0 : x > 709 ? kInfinity : found;
}

inline double log(double x) {
  if (!(x > 0 && x < kInfinity))
    return x == 0 ? -kInfinity : x < 0 ? std::numeric_limits<double>::quiet_NaN() : x;
  const int lifted = x < 0x1p-1022 ? 54 : 0;
  const int64_t bits = std::bit_cast<int64_t>(lifted ? x * 0x1p54 : x);
  // x is 2^n times a number within a factor of sqrt(2) of 1, whose logarithm is 2 atanh(s).
  const int64_t n = (bits - std::bit_cast<int64_t>(0x1.6a09e667f3bcdp-1)) >> 52;
  const double rest = std::bit_cast<double>(bits - n * (int64_t(1) << 52)), s = (rest - 1) / (rest + 1);
  const double near_zero = s * series<11>(s * s, [](int i) { return 2.0 / (2 * i + 1); });
  return (n - lifted) * kLn2High + (near_zero + (n - lifted) * kLn2Low);
}

// log(1 + exp(x)). The quotient makes up for what the sum has rounded away.
inline double softplus(double x) {
  if (x > 40) return x;
  const double small = exp(x), sum = 1 + small;
  return sum == 1 ? small : log(sum) * (small / (sum - 1));
}

struct Turn {
  double cosine, sine;
};

// For angles below 2^26, the error stays below 1e-15.
inline Turn turn(double angle) {
  const double rounded = angle * 0x1.45f306dc9c883p-1 + kRounder, quarters = rounded - kRounder;
  const double r = angle - quarters * 0x1.921fb5p0 - quarters * 0x1.110b4611a6263p-26;
  const double cosine = series<9>(-r * r, [](int i) { return 1 / factorial(2 * i); });
  const double sine = r * series<9>(-r * r, [](int i) { return 1 / factorial(2 * i + 1); });
  const Turn turns[] = {{cosine, sine}, {-sine, cosine}, {-cosine, -sine}, {sine, -cosine}};
  return turns[std::bit_cast<uint64_t>(rounded) % 4];
}

}  // namespace forerun::numerics
