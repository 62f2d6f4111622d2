from mechicl.cli import main

main()
