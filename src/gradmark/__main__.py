from gradmark.cli.main import main

main()
