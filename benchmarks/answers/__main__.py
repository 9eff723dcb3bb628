from benchmarks.answers.speed import main

main()
