from syclone.cli import main

main()
