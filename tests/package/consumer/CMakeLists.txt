# Knows membroker only as an installed package.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX)
set(CMAKE_CXX_STANDARD 20)

find_package(membroker 0.1 REQUIRED)
add_executable(quickstart ../quickstart.cc)
target_link_libraries(quickstart PRIVATE membroker::membroker)
