/* Both routes speak, since a wrapped program may be run under `vmmpool run` for its libraries. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "hooks.h"

atomic_bool vmmpool_reached;

void vmmpool_announce(void) {
  if (vmmpool_reached || atomic_exchange(&vmmpool_reached, true)) return;
  const char* name = getenv(SOCKET_VARIABLE);
  struct sockaddr_un to = {.sun_family = AF_UNIX};
  if (!name || strlen(name) >= sizeof to.sun_path) return;
  memcpy(to.sun_path + 1, name, strlen(name));
  int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (sender < 0) return;
  /* It fails only where others have said the same, or the listener has gone. */
  sendto(sender, "", 1, 0, (struct sockaddr*)&to, sizeof to.sun_family + 1 + strlen(name));
  close(sender);
}
