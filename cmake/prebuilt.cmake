# The usual shared helpers of the CPU's kernels, compiled with the library. A program made of the library's other
# objects writes their source. A build that lacks them compiles them at run time, like any other helper.
set(prebuilt_folder ${PROJECT_SOURCE_DIR}/src/backend/cpu/prebuilt)
add_library(tinsmith_prebuilt OBJECT ${prebuilt_folder}/table.c)
target_include_directories(tinsmith_prebuilt PRIVATE include src)
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 OR CMAKE_CROSSCOMPILING OR APPLE OR TINSMITH_SANITIZE OR TINSMITH_FUZZ)
  return()
endif()

add_executable(write_prebuilt ${prebuilt_folder}/write.c ${prebuilt_folder}/table.c $<TARGET_OBJECTS:tinsmith_objects>)
target_include_directories(write_prebuilt PRIVATE include src)
target_link_libraries(write_prebuilt PRIVATE ${dependencies})
target_compile_definitions(tinsmith_prebuilt PRIVATE TN_HAS_PREBUILT)

# The flags of src/backend/cpu/compiler.c and host.h.
set(kernel_flags -O2 -w -g0 -fno-lto -fno-fast-math -ffp-contract=fast -fno-math-errno -fno-strict-aliasing
                 -fno-tree-vectorize -fno-stack-protector -fomit-frame-pointer -mavx2 -mfma -mf16c -mbmi2)
set(avx2_flags -mno-avx512f)
set(avx512_flags -mavx512f -mavx512vl -mavx512bw -mavx512dq)
foreach(set avx2 avx512)
  set(source ${PROJECT_BINARY_DIR}/prebuilt_${set}.c)
  add_custom_command(OUTPUT ${source} DEPENDS write_prebuilt
                     COMMAND write_prebuilt ${set} ${source}.new
                     COMMAND ${CMAKE_COMMAND} -E copy_if_different ${source}.new ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${kernel_flags};${${set}_flags}")
  target_sources(tinsmith_prebuilt PRIVATE ${source})
endforeach()
