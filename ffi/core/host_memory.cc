#include "core/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace jx {
namespace {

int Checked(int result, const std::string& doing) {
  if (result >= 0) return result;
  if (errno == ENOMEM) throw OutOfMemory(doing + ": out of memory");
  throw std::system_error(errno, std::generic_category(), doing);
}

}  // namespace

// Both constructors delegate, so that the destructor runs if they throw.
HostSegment::HostSegment(size_t nbytes, Sharing sharing) : HostSegment() {
  if (sharing == Sharing::kFabric) throw std::runtime_error("host memory has no fabric handle");
  descriptor_ = Checked(memfd_create("jax_ext", MFD_CLOEXEC), "memfd_create");
  Checked(ftruncate(descriptor_, nbytes), "sizing host memory");
  Map(descriptor_, nbytes);
  if (sharing == Sharing::kNone) close(std::exchange(descriptor_, -1));
}

HostSegment::HostSegment(size_t nbytes, const Handle& handle) : HostSegment() {
  // Touching a page past the end would be a bus error.
  if (lseek(std::get<int>(handle), 0, SEEK_END) < off_t(nbytes)) {
    throw std::runtime_error("the shared memory is smaller than its owner said");
  }
  Map(std::get<int>(handle), nbytes);
}

HostSegment::~HostSegment() {
  if (address_ && process_ == getpid()) munmap(address_, nbytes_);
  if (descriptor_ >= 0) close(descriptor_);
}

Handle HostSegment::Export() {
  if (descriptor_ < 0) throw std::runtime_error("this host memory has no descriptor to export");
  return std::exchange(descriptor_, -1);
}

void HostSegment::Map(int descriptor, size_t nbytes) {
  const std::string doing = "mapping " + std::to_string(nbytes) + " bytes of host memory";
  void* mapped = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  Checked(mapped == MAP_FAILED ? -1 : 0, doing);
  address_ = static_cast<std::byte*>(mapped);
  nbytes_ = nbytes;
  Checked(madvise(mapped, nbytes, MADV_DONTFORK), doing);
}

}  // namespace jx
