add_library(crf OBJECT lattice.cpp mean_field.cpp)
# A compiler may fuse multiply-adds in one bundle width and not in another; a mask's result must not show it.
target_compile_options(crf PRIVATE -ffp-contract=off -fno-math-errno)
