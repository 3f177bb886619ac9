from rollout_worker.cli import main

main()
