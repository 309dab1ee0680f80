from mmrt.cli import main

raise SystemExit(main())
