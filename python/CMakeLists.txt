# The extension tinsmith._core, with the library inside. A wheel installs it; any other build leaves it in
# python/tinsmith/, so that PYTHONPATH=python is enough.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

glob_with_models(headers ${PROJECT_SOURCE_DIR}/include/tinsmith *.h)
glob_with_models(private_headers src private*.h)
list(APPEND headers ${private_headers} ${PROJECT_SOURCE_DIR}/src/ops/attention/scored.h)
file(GLOB generator CONFIGURE_DEPENDS generator/*.py)
glob_with_models(sources src *.c)

set(package ${CMAKE_CURRENT_SOURCE_DIR}/tinsmith)
if(SKBUILD)
  set(package ${CMAKE_CURRENT_BINARY_DIR})
endif()

add_custom_command(
  OUTPUT glue.c ${package}/_core.pyi
  COMMAND Python::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/generator $<$<BOOL:${TINSMITH_WERROR}>:--strict>
          --glue glue.c --stub ${package}/_core.pyi ${headers}
  DEPENDS ${headers} ${generator}
  COMMENT "Generating the Python glue"
  COMMAND_EXPAND_LISTS VERBATIM)
# The glue is thousands of straight lines of calls, which gain nothing from more optimisation.
set_source_files_properties(glue.c PROPERTIES COMPILE_OPTIONS -O1)

add_library(tinsmith_python MODULE glue.c ${sources})
target_include_directories(tinsmith_python PRIVATE src)
target_compile_definitions(tinsmith_python PRIVATE Py_LIMITED_API=0x030A0000)
target_compile_options(tinsmith_python PRIVATE -Wno-unused-parameter)
target_link_libraries(tinsmith_python PRIVATE ${tinsmith_libraries} Python::Module)
# The library's public functions stay visible, for back ends that are loaded at run time.
target_link_options(tinsmith_python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                                            LINKER:-Bsymbolic-functions)
set_target_properties(tinsmith_python PROPERTIES OUTPUT_NAME _core PREFIX "" SUFFIX .abi3.so
                                                 LIBRARY_OUTPUT_DIRECTORY ${package})

if(SKBUILD)
  install(TARGETS tinsmith_python LIBRARY DESTINATION tinsmith)
  install(FILES ${package}/_core.pyi DESTINATION tinsmith)
  foreach(carried ${CARRIED_PACKAGES}) # Debian's, whose libraries the wheel will carry
    install(FILES /usr/share/doc/${carried}/copyright DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME LICENSE.${carried})
  endforeach()
endif()
