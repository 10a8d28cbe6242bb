# frozen_string_literal: true

require_relative "../find_library"

FindLibrary.configure
create_makefile("vmmpool/cumo_hook")
