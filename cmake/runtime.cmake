# The library that only runs compiled models. It needs nothing but the C library, and is a subset of the core.
file(GLOB runtime_sources CONFIGURE_DEPENDS src/base/*.c src/compiled/*.c)
list(FILTER runtime_sources EXCLUDE REGEX "/tensors\\.c$")
list(APPEND runtime_sources src/backend/cpu/host.c src/backend/cpu/named_sets.c src/backend/cpu/pool.c src/ir/dtype.c
     src/runtime/fault_message.c)
add_library(tinsmith_runtime SHARED ${runtime_sources})
add_library(tinsmith::runtime ALIAS tinsmith_runtime)
target_include_directories(tinsmith_runtime PRIVATE src PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(tinsmith_runtime PRIVATE Threads::Threads m)
set_target_properties(tinsmith_runtime PROPERTIES OUTPUT_NAME tinsmith-runtime EXPORT_NAME runtime
                                                  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_link_options(tinsmith_runtime PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map
                                             LINKER:-Bsymbolic-functions LINKER:-z,nodelete
                                             ${no_undefined})
