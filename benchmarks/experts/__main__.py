from benchmarks.experts.measures import main

main()
