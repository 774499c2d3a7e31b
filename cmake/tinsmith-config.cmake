# Defines the targets tinsmith::tinsmith (shared) and tinsmith::static, and where the models library was built,
# tinsmith::models and tinsmith::models_static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(ZLIB)
include("${CMAKE_CURRENT_LIST_DIR}/tinsmith-targets.cmake")
