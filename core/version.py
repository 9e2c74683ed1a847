"""The release. The build reads it from here, so it is right in a plain checkout too."""

VERSION = "0.1.0"
