import sys

from vlmkit.cli.main import main

sys.exit(main())
