# frozen_string_literal: true

require "mkmf"

$CFLAGS << " -Wall -Werror"
$CFLAGS << " -DSTREAMS" if enable_config("streams")
$LIBS << " -lcuda"
create_makefile("cumo")
