# frozen_string_literal: true

module VmmPool
  VERSION = "0.1.0"
end
