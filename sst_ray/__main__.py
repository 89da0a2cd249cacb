from sst_ray.cli import main

raise SystemExit(main())
