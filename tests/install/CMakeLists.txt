cmake_minimum_required(VERSION 3.18)
project(uses_tinsmith LANGUAGES C)

find_package(tinsmith 0.1 REQUIRED)
add_executable(with_shared main.c)
target_link_libraries(with_shared PRIVATE tinsmith::tinsmith)
add_executable(with_static main.c)
target_link_libraries(with_static PRIVATE tinsmith::static)
