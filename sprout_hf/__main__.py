from sprout_hf.cli import main

main()
