# Installs the libraries and headers, the command-line tool, a pkg-config file and the CMake package "tinsmith".
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tinsmith)

install(TARGETS tinsmith tinsmith_static EXPORT tinsmith-targets)
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
if(TARGET tinsmith_cli)
  install(TARGETS tinsmith_cli)
endif()

install(EXPORT tinsmith-targets NAMESPACE tinsmith:: DESTINATION ${package_dir})
write_basic_package_version_file(tinsmith-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/tinsmith-config.cmake ${PROJECT_BINARY_DIR}/tinsmith-config-version.cmake DESTINATION ${package_dir})

# The pkg-config file finds the rest from its own place, so `cmake --install --prefix` and moved trees both work.
file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tinsmith.pc.in tinsmith.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tinsmith.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(TARGET tinsmith_runtime)
  install(TARGETS tinsmith_runtime EXPORT tinsmith-targets)
  configure_file(cmake/tinsmith-runtime.pc.in tinsmith-runtime.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/tinsmith-runtime.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()

if(TARGET tinsmith_models)
  install(TARGETS tinsmith_models tinsmith_models_static EXPORT tinsmith-targets)
  list(JOIN models_packages ", " models_requires)
  configure_file(cmake/tinsmith-models.pc.in tinsmith-models.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/tinsmith-models.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
