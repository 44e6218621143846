from trainlib.cli.main import main

main()
