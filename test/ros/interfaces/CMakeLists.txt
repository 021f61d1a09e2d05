cmake_minimum_required(VERSION 3.20)
project(${PACKAGE} C CXX)

find_package(ament_cmake REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(std_msgs REQUIRED)
# The wheels export include directories of the machine that built them, and CMake rejects those that do not exist.
get_directory_property(TARGETS IMPORTED_TARGETS)
list(FILTER TARGETS INCLUDE REGEX "__rosidl_generator_py$")
set_target_properties(${TARGETS} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "")
file(GLOB MESSAGES RELATIVE ${PROJECT_SOURCE_DIR} msg/*.msg)
rosidl_generate_interfaces(${PACKAGE} ${MESSAGES} DEPENDENCIES geometry_msgs std_msgs)
ament_package()
