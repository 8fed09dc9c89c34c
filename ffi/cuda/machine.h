// Facts about this build, the driver and the GPUs that it shows. It needs no CUDA header.
#pragma once

#include <string>
#include <vector>

namespace jx::cuda {

// Versions are CUDA's: 13000 for 13.0. Architectures and capabilities are 90 for Hopper.
// A GPU is named by its ordinal.
struct Machine {
  static int CompilerVersion();
  static std::vector<int> Architectures();
  static int DriverVersion();

  // By ordinal, as 32 hexadecimal digits.
  static std::vector<std::string> Uuids();
  static int Capability(int gpu);
  static size_t FreeBytes(int gpu);
  // For the rest of this thread's life, as another library expects.
  static void MakeCurrent(int gpu);

  // Of a network card's writes to this GPU's memory: whether CUDA promises that every GPU sees them
  // in order, whether the host can flush them, and that flush. Not run on hardware.
  static bool OrdersRdmaWrites(int gpu);
  static bool CanFlushRdmaWrites(int gpu);
  static void FlushRdmaWrites(int gpu);

  // Both are for two different physical GPUs.
  static bool HasPeerAccess(int user, int owner);
  static bool HasNativeAtomics(int user, int owner);
};

}  // namespace jx::cuda
