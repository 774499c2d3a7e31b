# Code that the library compiles at run time is kept in src/**/NAME.cu or NAME.inc, and linked as the string
# tn_embedded_NAME.
file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/*.cu ${PROJECT_SOURCE_DIR}/src/*.inc)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${device_sources})
set(definitions "")
foreach(source ${device_sources})
  get_filename_component(name ${source} NAME_WE)
  file(READ ${source} hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND definitions "const char tn_embedded_${name}[] = {${bytes}0};\n")
endforeach()
file(CONFIGURE OUTPUT embedded.c CONTENT "${definitions}")
list(APPEND sources ${PROJECT_BINARY_DIR}/embedded.c)
