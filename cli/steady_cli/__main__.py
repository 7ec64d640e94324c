import sys

from steady_cli.main import main

sys.exit(main())
