#include "machine.h"

#include <pthread.h>

#include <set>

#include "check.h"

#ifdef FORERUN_X86
#include <cpuid.h>
#elif defined(FORERUN_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(FORERUN_ARM)
#include <sys/auxv.h>
#endif

namespace forerun {

#ifdef FORERUN_X86
// A build for tests, whose wider instructions are done in software.
#ifdef FORERUN_EMULATED
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

// Older compilers cannot ask for it by name.
static bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#elif defined(FORERUN_ARM) && defined(__APPLE__)
static bool has_dot_product() {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
}
#elif defined(FORERUN_ARM)
// HWCAP_ASIMDDP, which the headers of older systems lack.
static bool has_dot_product() { return getauxval(AT_HWCAP) >> 20 & 1; }
#endif

std::vector<const Kernels*> instruction_sets() {
  std::vector<const Kernels*> found;
#ifdef FORERUN_X86
  // Every CPU with AVX2 and FMA has F16C, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512bw = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
  if (kEmulated || (avx512bw && __builtin_cpu_supports("avx512vnni"))) found.push_back(&kAvx512);
  if (kEmulated || avx512bw) found.push_back(&kAvx512Bw);
  if (kEmulated || (avx2 && has_avx_vnni())) found.push_back(&kAvxVnni);
  if (avx2) found.push_back(&kAvx2);
#elif defined(FORERUN_ARM)
  if (has_dot_product()) found.push_back(&kNeonDot);
  found.push_back(&kNeon);
#endif
  found.push_back(&kPortable);
  return found;
}

// Zen 5 does not. It is AMD's first with VP2INTERSECT, and older compilers do not know it by name.
bool prefers_stripes() {
#ifdef FORERUN_X86
  return !(__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect"));
#else
  return true;
#endif
}

// Zen 1 and 2 have not: they multiply integers at half the rate of later cores, or less.
bool prefers_packing() {
#ifdef FORERUN_X86
  return !__builtin_cpu_is("amdfam17h");
#else
  return false;
#endif
}

static const Kernels& named(const std::string& name) {
  for (const Kernels* kernels : instruction_sets())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this CPU does not have that instruction set");
}

// A fork holds every machine, so that the child gets neither half a pass nor a lock that nobody will open.
struct Machines {
  std::mutex guard;
  std::set<std::mutex*> mutexes;
};

// Never destroyed, since a machine may outlive the static objects.
static Machines& all() {
  static Machines* machines = new Machines;
  return *machines;
}

static void before_fork() {
  all().guard.lock();
  for (std::mutex* mutex : all().mutexes) mutex->lock();
}

static void after_fork() {
  for (std::mutex* mutex : all().mutexes) mutex->unlock();
  all().guard.unlock();
}

[[maybe_unused]] static const int kRegistered = pthread_atfork(before_fork, after_fork, after_fork);

Machine::Machine(const std::string& instruction_set, int threads, bool striped, bool packed)
    : kernels(named(instruction_set)),
      striped(striped),
      packed(packed && kernels.packed_bf16.multiply),
      pool(checked_size(threads, "the thread count is out of range")) {
  const std::lock_guard lock(all().guard);
  all().mutexes.insert(&mutex_);
}

Machine::~Machine() {
  const std::lock_guard lock(all().guard);
  all().mutexes.erase(&mutex_);
}

std::unique_lock<std::mutex> Machine::use() {
  std::unique_lock lock(mutex_);
  pool.revive();
  return lock;
}

}  // namespace forerun
