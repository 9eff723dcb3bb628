nanobind_add_module(_search NOMINSIZE binding.cpp codes.cpp graph.cpp popcount.cpp)
install(TARGETS _search LIBRARY DESTINATION edge_rag/kernels_cpu)
