// glibc takes a thread's thread-local variables out of its stack, and CUDA's libraries have over 100 KiB of them. A
// library that asks for small stacks, as the metrics server does, could then start no thread. So this program's
// definition, which comes before glibc's for every library, sets a floor.
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>

extern "C" int pthread_attr_setstacksize(pthread_attr_t* attributes, size_t bytes) noexcept {
  constexpr size_t kLeastStackBytes = 1 << 20;
  const auto next = reinterpret_cast<int (*)(pthread_attr_t*, size_t)>(dlsym(RTLD_NEXT, "pthread_attr_setstacksize"));
  return next(attributes, std::max(bytes, kLeastStackBytes));
}
