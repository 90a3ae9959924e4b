import sys

from kvext.cli.main import main

sys.exit(main())
