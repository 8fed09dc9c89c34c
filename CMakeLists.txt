cmake_minimum_required(VERSION 3.26)
project(jax_ext LANGUAGES CXX)

set(default_cuda AUTO)
if(DEFINED ENV{JAX_EXT_CUDA})
  set(default_cuda $ENV{JAX_EXT_CUDA})
endif()
set(JAX_EXT_CUDA ${default_cuda} CACHE STRING
    "The CUDA back end: ON, OFF, AUTO (if nvcc is found), or PIP (with the nvcc in NVIDIA's wheels)")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(Threads REQUIRED)

function(find_python_package variable name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()

find_python_package(jaxlib_dir jaxlib)
find_python_package(nanobind_dir nanobind)
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_dir}/cmake NO_DEFAULT_PATH)

if(JAX_EXT_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  set(JAX_EXT_CUDA ${CMAKE_CUDA_COMPILER})
elseif(JAX_EXT_CUDA STREQUAL PIP)
  find_python_package(toolkit nvidia.cu13)
  set(CMAKE_CUDA_COMPILER ${toolkit}/bin/nvcc)
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L${toolkit}/lib")  # nvcc looks in lib64.
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ffi/core/*.cc ffi/cpu/*.cc ffi/python/*.cc)
if(JAX_EXT_CUDA)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES} $ENV{CUDAARCHS})
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  # The defaults come after that test of the compiler, which an old one would fail with no hint.
  if(NOT architectures)
    # The code for 80 serves 86 and 87, and the PTX for 100 whatever comes later.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90-real 100 120-real CACHE STRING "" FORCE)
  endif()
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
    message(FATAL_ERROR
      "jax_ext needs CUDA 12.8 or later, and ${CMAKE_CUDA_COMPILER} is "
      "${CMAKE_CUDA_COMPILER_VERSION}. With driver 580 or later, set JAX_EXT_CUDA=PIP. With an "
      "older one, set CUDACXX to the nvcc of CUDA 12.8 or 12.9, from NVIDIA's toolkit or "
      "conda-forge's cuda-nvcc. For CPU only, set JAX_EXT_CUDA=OFF.")
  endif()
  # wgmma exists only in sm_90a, whose code runs on Hopper alone.
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90-real$" 90a-real)
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90a-real;90-virtual")
  set(CMAKE_CUDA_STANDARD 20)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ffi/cuda/*.cc ffi/cuda/*.cu)
else()
  message(STATUS "Building jax_ext without its CUDA back end")
endif()

# The build's name is a hash of every source, so a change to any of them configures again.
file(GLOB_RECURSE hashed RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS
     ffi/*.h ffi/*.cc ffi/*.cu ffi/*.cuh jax_ext/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${hashed})
set(build "")
foreach(source IN LISTS hashed)
  file(SHA256 ${PROJECT_SOURCE_DIR}/${source} contents)
  string(SHA256 build "${build} ${source} ${contents}")
endforeach()
string(SUBSTRING ${build} 0 16 build)
set_source_files_properties(ffi/core/build.cc PROPERTIES
                            COMPILE_DEFINITIONS JAX_EXT_BUILD="${build}")

# The product of two 16-bit floats is exact in float32, so there a fused multiply-add rounds alike.
set_source_files_properties(ffi/cpu/chain/matmul.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

nanobind_add_module(_native STABLE_ABI NOMINSIZE ${sources} ${cuda_sources})
target_include_directories(_native PRIVATE ffi)
target_include_directories(_native SYSTEM PRIVATE ${jaxlib_dir}/include)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Results are promised to the bit, so a multiply and an add fuse only where the source says so.
target_compile_options(_native PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -ffp-contract=off -fno-strict-aliasing -fno-math-errno
    -fno-trapping-math>
  $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false --expt-relaxed-constexpr -Xptxas=-warn-spills
    -Xcompiler=-fvisibility=hidden>)
if(JAX_EXT_CUDA)
  target_compile_definitions(_native PRIVATE JAX_EXT_CUDA)
  target_include_directories(_native SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()

install(TARGETS _native LIBRARY DESTINATION jax_ext)
