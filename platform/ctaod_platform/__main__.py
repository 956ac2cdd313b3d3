from ctaod_platform.cli import main

raise SystemExit(main())
